"""Turns games of many players into one episode for each seat. No framework is in it."""
