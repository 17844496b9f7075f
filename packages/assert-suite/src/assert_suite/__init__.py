"""Installs the suite's libraries, and provides the `assert-suite` command."""
