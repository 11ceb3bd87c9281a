"""The recorded program as data, and the interpreter that runs it again."""
