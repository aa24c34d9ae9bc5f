"""`runs` and `clean`: living with many run folders."""
