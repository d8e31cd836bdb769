name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The Slurm tests need root, and a host name that resolves to loopback.
    container:
      image: python:3.11-bookworm
      options: --hostname localhost --init
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - name: Install the servers, then `make test`
        run: .ci/run
