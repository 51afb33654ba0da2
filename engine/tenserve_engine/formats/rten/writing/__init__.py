"""From any graph to the format's records, or to the reasons why that cannot be done."""
