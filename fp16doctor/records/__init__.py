"""Plain frozen records, and the files that they are kept in. Nothing here needs torch."""
