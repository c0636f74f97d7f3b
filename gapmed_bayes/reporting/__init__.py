"""Tables, sentences, plots, the report and saved fits."""
