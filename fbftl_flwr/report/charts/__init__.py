"""Charts, each defined once for the page and for PDF and SVG files."""
