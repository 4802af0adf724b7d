"""Turns files as people save them into rows of text cells, for tables and edge lists alike.

An `InputError` from here names the line, and the caller adds the file's name.
"""
