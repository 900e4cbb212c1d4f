"""The HTML report, drawn from plain data that the report step gathers."""
