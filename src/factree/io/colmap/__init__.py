"""COLMAP's sparse models: folders of text or binary files."""
