#!/bin/sh
# Succeed once Redis or Valkey 7.0 or later is on PATH, or in bin/ of the folder that is given.
# If need be, it is unpacked there. Installing Debian's package would take root, and would start a
# Redis with no password at every boot.
set -eu

mkdir -p "$1/bin"
prefix=$(cd "$1" && pwd)
home=$prefix/redis
PATH=$prefix/bin:$PATH

has() { command -v "$1" >/dev/null 2>&1; }

usable() {
    for server in redis-server valkey-server; do
        has "$server" || continue
        banner=$("$server" --version) || continue
        version=${banner#*v=}
        [ "${version%%.*}" -ge 7 ] && return 0
    done
    return 1
}

# Takes the folder of the programs, within $home.
link() {
    for program in redis-server redis-cli; do
        cat > "$prefix/bin/$program" <<END
#!/bin/sh
home=\${0%/*}/../redis
for libraries in "\$home"/usr/lib/*-linux-*; do export LD_LIBRARY_PATH="\$libraries"; done
exec "\$home/$1/$program" "\$@"
END
        chmod +x "$prefix/bin/$program"
    done
    hash -r
}

from_apt() {
    has apt-get && mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial" || return 1
    set -- -qq -o "Dir::State::Lists=$home/apt/lists" -o "Dir::Cache=$home/apt" -o Debug::NoLocking=1
    apt-get "$@" update || true # The source that failed may not be the one with Redis.
    apt-get "$@" install --download-only --reinstall --no-install-recommends \
        redis-server redis-tools || return 1
    for package in "$home"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$home" || return 1
    done
    rm -r "$home/apt"
    link usr/bin
}

from_conda_forge() {
    for conda in micromamba mamba conda; do
        has "$conda" || continue
        "$conda" create -y -q -p "$home" --override-channels -c conda-forge redis-server || return 1
        link bin
        return
    done
    return 1
}

from_homebrew() { has brew && brew install redis; }

forget() {
    [ ! -e "$home" ] || rm -rf "$home" "$prefix/bin/redis-server" "$prefix/bin/redis-cli"
    hash -r
}

usable && exit 0
echo "Fetching Redis. No service is started." >&2
for way in from_apt from_conda_forge from_homebrew; do
    forget
    "$way" && usable && exit 0
done
forget
echo "Tailrace needs Redis or Valkey 7.0 or later, and apt, conda and Homebrew gave none." >&2
echo "Put redis-server or valkey-server on PATH. No service has to run." >&2
exit 1
