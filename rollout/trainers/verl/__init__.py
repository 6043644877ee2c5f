"""doomcut as a plugin of verl: an agent loop, and a trainer that corrects its advantages for aborts."""
