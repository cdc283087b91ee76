"""Run and evaluation directories, and their stored records."""
