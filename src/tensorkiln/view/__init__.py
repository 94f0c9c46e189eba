"""The page that `kiln view` writes.

`recording` compiles a model and keeps what the compiler decided. `report` turns that and a profile
into plain data, which `page.js` draws.
"""
