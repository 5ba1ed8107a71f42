"""Statistics, tables, figures and the HTML page. The report reads run directories and never trains."""
