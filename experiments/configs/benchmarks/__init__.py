"""What the recipes of one benchmark share: its prompt, its horizon and its sizes.

A value marked "ours" is our choice, where we do not know the published one.
"""
