"""The SCD rules: observations in, row changes out. No I/O and no clock. See docs/repair.md."""
