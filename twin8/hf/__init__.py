"""All that needs Hugging Face's libraries. Importing it imports none of them."""
