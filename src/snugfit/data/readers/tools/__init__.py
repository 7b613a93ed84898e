"""Labelled data as annotation tools save it, with a reader for each tool."""
