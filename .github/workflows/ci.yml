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

  # The tests that need only Rust.
  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked --package ottla --all-features

  # The examples, and the tests in `tests/`, use the signals of Unix.
  windows:
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked --package ottla --all-features --lib --bins
      - run: cargo test --locked --package ottla --all-features --doc
