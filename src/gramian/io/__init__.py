"""Files: users' tables and graph files in, saved results out."""
