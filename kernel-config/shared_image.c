// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Reading the image's files in place. `build` includes this in ext4's file.c.
 *
 * The monitor shows the file under /dev/vda as read-only memory, and says where in the argument
 * ext4.image=BYTES@ADDRESS. A file that nothing has written since the boot is *shared*: it is read
 * and mapped from there, and not through the page cache. So it costs the guest no RAM, a rollback
 * has nothing to undo, and all sandboxes use the host's one copy.
 *
 * A file stops being shared, for good, when it is opened for writing or truncated, which are the only
 * ways to other contents. The disk has the same blocks, so nothing is copied.
 */

#include <linux/memremap.h>

/* How many pages a fault maps, and how many a read copies before it lets others run. */
#define FAULT_PAGES 32
#define READ_PAGES 512
#define SUPERBLOCK_OFFSET 1024

static struct {
	phys_addr_t address;
	u64 bytes;
	void *contents;
	struct dev_pagemap pagemap;
	/* A bit for each of its inodes. Until the image has been found, it has none. */
	unsigned long *unshared;
	u32 inodes;
} image;

static int __init image_parse_argument(char *text)
{
	image.bytes = memparse(text, &text);
	if (*text == '@')
		image.address = memparse(text + 1, &text);
	return 1;
}
__setup("ext4.image=", image_parse_argument);

static int __init image_find(void)
{
	const struct ext4_super_block *super;
	u32 inodes;

	if (!image.address || image.bytes < PAGE_SIZE)
		return 0;

	/* Described as pages of 1 GiB, it takes 40 KiB of RAM for each, and not 16 MiB. */
	image.pagemap.type = MEMORY_DEVICE_GENERIC;
	image.pagemap.vmemmap_shift = PUD_SHIFT - PAGE_SHIFT;
	image.pagemap.nr_range = 1;
	image.pagemap.range.start = image.address;
	image.pagemap.range.end = image.address + ALIGN(image.bytes, PUD_SIZE) - 1;
	image.contents = memremap_pages(&image.pagemap, NUMA_NO_NODE);
	if (IS_ERR(image.contents))
		return PTR_ERR(image.contents);

	/* To replay a journal can change any block. */
	super = image.contents + SUPERBLOCK_OFFSET;
	if (le16_to_cpu(super->s_magic) != EXT4_SUPER_MAGIC ||
	    le32_to_cpu(super->s_feature_incompat) & EXT4_FEATURE_INCOMPAT_RECOVER)
		return 0;

	inodes = le32_to_cpu(super->s_inodes_count);
	image.unshared = kvcalloc(BITS_TO_LONGS(inodes), sizeof(long), GFP_KERNEL);
	if (!image.unshared)
		return -ENOMEM;
	image.inodes = inodes;
	return 0;
}
device_initcall(image_find);

/* Whether this is /dev/vda, and it was still the image when it was mounted. */
static bool image_is_under(struct super_block *sb)
{
	return !strcmp(sb->s_id, "vda") && sb->s_blocksize == PAGE_SIZE &&
	       EXT4_SB(sb)->s_sectors_written_start == 0;
}

static bool image_is_shared(struct inode *inode)
{
	return inode->i_ino < image.inodes && image_is_under(inode->i_sb) &&
	       !test_bit(inode->i_ino, image.unshared);
}

/* Once this returns, no process has a page of the file mapped from the image, or will get one. */
static void image_unshare(struct inode *inode)
{
	if (!image_is_shared(inode))
		return;
	filemap_invalidate_lock(inode->i_mapping);
	unmap_mapping_range(inode->i_mapping, 0, 0, false);
	set_bit(inode->i_ino, image.unshared);
	filemap_invalidate_unlock(inode->i_mapping);
}

/*
 * Finds a file's bytes in the image, from the page `first` on and for at most `pages`. Returns how many
 * lie side by side there, and sets `block` to the first one's. For anything else, a hole or an error
 * too, it returns 0, and the page cache has the answer.
 */
static size_t image_locate(struct inode *inode, pgoff_t first, unsigned int pages, u64 *block)
{
	struct ext4_map_blocks map = { .m_lblk = first, .m_len = pages };
	loff_t size = i_size_read(inode);
	int found;

	if (!image_is_shared(inode) || ext4_has_inline_data(inode) ||
	    first >= DIV_ROUND_UP(size, PAGE_SIZE))
		return 0;

	found = ext4_map_blocks(NULL, inode, &map, 0);
	if (found <= 0 || !(map.m_flags & EXT4_MAP_MAPPED) ||
	    map.m_pblk + found > image.bytes >> PAGE_SHIFT)
		return 0;

	/* A writer may have come meanwhile, and then the size and the blocks may be its own. */
	smp_rmb();
	if (!image_is_shared(inode))
		return 0;
	*block = map.m_pblk;
	return min_t(u64, (u64)found << PAGE_SHIFT, size - ((u64)first << PAGE_SHIFT));
}

static ssize_t image_read_iter(struct kiocb *iocb, struct iov_iter *to)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t done = 0;
	ssize_t rest;

	while (iov_iter_count(to) && !(iocb->ki_flags & IOCB_DIRECT)) {
		size_t skipped = offset_in_page(iocb->ki_pos);
		size_t copied;
		size_t found;
		u64 block;

		found = image_locate(inode, iocb->ki_pos >> PAGE_SHIFT, READ_PAGES, &block);
		if (found <= skipped)
			break;
		copied = copy_to_iter(image.contents + (block << PAGE_SHIFT) + skipped,
				      found - skipped, to);
		if (!copied)
			break;
		iocb->ki_pos += copied;
		done += copied;
		cond_resched();
	}
	if (!done)
		return ext4_file_read_iter(iocb, to);

	file_accessed(iocb->ki_filp);
	rest = ext4_file_read_iter(iocb, to);
	return done + max_t(ssize_t, rest, 0);
}

static ssize_t image_splice_read(struct file *file, loff_t *position, struct pipe_inode_info *pipe,
				 size_t len, unsigned int flags)
{
	if (image_is_shared(file_inode(file)))
		return copy_splice_read(file, position, pipe, len, flags);
	return ext4_file_splice_read(file, position, pipe, len, flags);
}

/* The pages are mapped read-only. A write to a private mapping then faults again, and gets a copy. */
static vm_fault_t image_fault(struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	struct inode *inode = file_inode(vma->vm_file);
	unsigned long end = min(vmf->address + FAULT_PAGES * PAGE_SIZE,
				pmd_addr_end(vmf->address, vma->vm_end));
	int error = 0;
	size_t found;
	u64 block;

	filemap_invalidate_lock_shared(inode->i_mapping);
	found = image_locate(inode, vmf->pgoff, (end - vmf->address) >> PAGE_SHIFT, &block);
	/* It stops at the first page that is mapped already. */
	for (size_t done = 0; done < found && !error; done += PAGE_SIZE) {
		struct page *page = pfn_to_page(PHYS_PFN(image.address + done) + block);

		error = vm_insert_page(vma, vmf->address + done, page);
	}
	filemap_invalidate_unlock_shared(inode->i_mapping);

	if (!found)
		return filemap_fault(vmf);
	return error && error != -EBUSY ? vmf_error(error) : VM_FAULT_NOPAGE;
}

static const struct vm_operations_struct image_vm_ops = {
	.fault = image_fault,
	.map_pages = filemap_map_pages,
};

static int image_mmap(struct file *file, struct vm_area_struct *vma)
{
	int error = ext4_file_mmap(file, vma);

	/* It is not open for writing then, so no shared mapping of it can ever be written. */
	if (!error && image_is_shared(file_inode(file))) {
		vm_flags_set(vma, VM_MIXEDMAP);
		vma->vm_ops = &image_vm_ops;
	}
	return error;
}

static int image_open(struct inode *inode, struct file *file)
{
	if (file->f_mode & FMODE_WRITE)
		image_unshare(inode);
	return ext4_file_open(inode, file);
}

static int image_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *change)
{
	if (change->ia_valid & ATTR_SIZE)
		image_unshare(d_inode(dentry));
	return ext4_setattr(idmap, dentry, change);
}

/* The tables of operations come next, and get ours. */
#define ext4_file_read_iter image_read_iter
#define ext4_file_splice_read image_splice_read
#define ext4_file_mmap image_mmap
#define ext4_file_open image_open
#define ext4_setattr image_setattr
