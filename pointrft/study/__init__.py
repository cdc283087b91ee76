"""The paper's variants and ablations, from one file to its tables."""
