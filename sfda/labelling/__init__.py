"""A few labels from a person: choosing the images, reading the sheet back, and the verdict."""
