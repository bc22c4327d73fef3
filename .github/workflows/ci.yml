name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # Clippy's lints and rustdoc's JSON change from one compiler to the next.
      - run: rustup default 1.95.0
      - run: .ci/run
