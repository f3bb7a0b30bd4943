"""`twinrun compare`: whole training runs on several frameworks, and a verdict on their scores."""
