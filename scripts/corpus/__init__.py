"""Fetches and exports the models of models/corpus.toml, and makes their inputs."""
