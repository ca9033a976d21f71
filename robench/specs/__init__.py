"""The TOML files that people write and robench checks: suites, agent cards and recipes."""
