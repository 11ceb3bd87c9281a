# A hosted Mac has a virtual GPU. A pass shows that Apple's compiler accepts the kernels and that
# they give the right answers there. It says nothing about speed on real hardware.
name: Mac

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", packages: ". mlx==0.26.2 pytest pytest-xdist" }
          - { python: "3.12", packages: ". mlx==0.31.1 pytest pytest-xdist" }
          - { python: "3.x", packages: "'.[dev]'" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -e ${{ matrix.packages }}
      - name: Show which path the checks take
        run: python -c "from mlxnan import checks; print(checks.scan_path(), checks.self_check(), sep='\n')"
      - run: pytest -n 2
