# Sets nothing, so that every setting has the default that `fit --help` shows.
model: {}
