"""One folder for each framework. They are loaded by name, from ``base.framework_table``."""
