"""What people see in a terminal or a notebook. Users' text is always shown as text, never as markup."""
