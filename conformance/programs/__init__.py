"""Shows that a refactor changes no program, by recording the StableHLO of two builds."""
