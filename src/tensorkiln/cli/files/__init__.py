"""The files that the command reads inputs from and writes outputs to.

`inputs` and `outputs` pick a format. `images`, `sounds` and `tables` each read and write one kind.
"""
