"""Running a user's training script unedited, and recording what it does."""
