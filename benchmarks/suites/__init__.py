"""The benchmark suites. Each defines `ROWS`, `measure_row(name, options)` and `format_tables(results)`."""
