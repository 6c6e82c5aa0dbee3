"""Results in a terminal. Everything goes in as rich `Text`, which is never read as markup."""
