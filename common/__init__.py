"""The few things that every part needs: errors, secrets, private files and supervised tasks."""
