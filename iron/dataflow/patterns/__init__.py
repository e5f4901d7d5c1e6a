"""The topologies that operators share."""
