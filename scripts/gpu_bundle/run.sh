#!/bin/sh
# Check a GPU with no network and no weights. `./run.sh --help` lists the commands and their flags.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here/src:$here/site:$here${PYTHONPATH:+:$PYTHONPATH}" PATH="$here/bin:$PATH"
export HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export PYTEST_PLUGINS=pytest_asyncio.plugin,pytest_timeout,xdist.plugin
unset PYTHONDONTWRITEBYTECODE # Or each of many processes would compile the same modules.
[ $# -gt 0 ] || set -- --help
exec "${PYTHON:-python3}" -P -m tests.support.card "$@"
