"""The code behind the admin's commands, which create, migrate, check and reload a site."""
