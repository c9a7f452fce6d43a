"""Files and flags become one frozen, typed `RunConfig`."""
