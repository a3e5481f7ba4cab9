"""Write grammars for llguidance, and read the JSON schemas that go into them."""
