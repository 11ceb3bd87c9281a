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
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e ".[dev]"
      - name: Show which path the checks take
        run: python -c "from mlxnan import checks; print(checks.scan_path(), checks.self_check(), sep='\n')"
      - run: pytest
