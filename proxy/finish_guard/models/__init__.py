"""The data types that every layer shares: requests, completions, errors, headers and JSON decoding."""
