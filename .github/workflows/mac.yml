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
    timeout-minutes: 60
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
      - name: Require Metal, without which a pass would say nothing
        run: python -c "from mlxnan import checks; assert checks.scan_path() == 'metal'"
      - name: Run the kernels and the fusion tests under Metal's validation
        env:
          MTL_DEBUG_LAYER: "1"
          MTL_SHADER_VALIDATION: "1"
        # `doctor` exits with 2 if the self-check fails. The validation writes to stderr, which
        # test_children.py compares, so that file runs in the next step.
        run: |
          mlxnan doctor
          mlxnan demo
          pytest -n 2 tests/checks tests/fusion --ignore tests/fusion/test_children.py
      # Without validation, because some of these programs read out of range on purpose.
      - name: Run all tests
        run: pytest -n 2 --durations=20
