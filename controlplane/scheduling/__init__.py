"""Who gets which slots. Pure functions of plain data: no sockets, no clock."""
