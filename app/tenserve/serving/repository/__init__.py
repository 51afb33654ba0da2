"""Which models are served: finding, fetching, configuring and loading them."""
