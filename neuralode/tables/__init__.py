"""Reading measurements from CSV, TSV and xlsx files as people save them."""
