"""Tables: finds the header, the label and the features, and what the cells mean."""
