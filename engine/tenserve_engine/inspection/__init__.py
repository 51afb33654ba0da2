"""A model as its file describes it: names, types, nodes, metadata and example inputs."""
