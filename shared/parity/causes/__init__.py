"""The diagnoses that several stages share: of dropout, of a loss and of an optimizer."""
