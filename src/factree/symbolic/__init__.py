"""Orderings, elimination trees and cliques of the block graph. Integers only."""
