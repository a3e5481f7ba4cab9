"""From a schema or a list of tools to a grammar that constrains the reply."""
