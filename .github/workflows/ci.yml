name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

# It publishes nothing, so it needs no secret and no right to write.
permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # With no environment named, this only puts micromamba on PATH.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Ubuntu denies a user namespace its networks, which the chaos test needs.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          # The default build of torch brings gigabytes of CUDA libraries.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build one abi3 wheel, for Python 3.11 and later
        run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_*
      # The extension is optional, so a build succeeds without it.
      - name: Load the kernels, in another Python than built them
        run: |
          python3 -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install --no-deps dist/*-abi3-manylinux*.whl
          "$RUNNER_TEMP/env/bin/python" -I -c 'import tailrace.kernels._native'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error

  image:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        image: [gateway, worker, cuda]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      IMAGE: ${{ matrix.image }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for CUDA
        if: matrix.image == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      # One card's kernels show that they compile.
      - run: docker build --file "deploy/$IMAGE.Dockerfile" --build-arg CARDS=9.0 --tag "tailrace-$IMAGE" .
      - run: docker run --rm --read-only --entrypoint tailrace "tailrace-$IMAGE" --version
